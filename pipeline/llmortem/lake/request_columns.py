"""The columns of a request that pass unchanged from its staged record to the `requests` table."""

from llmortem.lake.schema import FLAG, FLOAT, INT, TEXT, Column

ASKED = (
    Column("api", TEXT, "`chat`, `completions`, `responses` or `messages`."),
    Column("caller", TEXT, "Who sent it: the record's `caller` or team, or else the request's `user`."),
    Column("recorded_by", TEXT, "The tool whose record it is, such as `litellm` or `envoy+otel`. Null for a client's."),
    Column("is_stream", FLAG, "Whether the answer was streamed."),
    Column("expects_json", FLAG, "Whether the answer had to be JSON."),
    Column("has_tools", FLAG, "Whether tools were offered."),
    Column("top_p", FLOAT, "As requested."),
    Column("repetition_penalty", FLOAT, "As requested."),
    Column("presence_penalty", FLOAT, "As requested."),
    Column("frequency_penalty", FLOAT, "As requested."),
    Column("prompt", TEXT, 'The prompt or messages. Kept only with `store_text = "all"`.'),
)

ANSWERED = (
    Column("error", TEXT, "The error that the client saw, in the body, in the stream or from its own library."),
    Column("has_client_left", FLAG, "Whether a proxy saw the client close its connection before the answer ended."),
    Column("stop_token_id", INT, "The token id that ended the answer: vLLM's numeric `stop_reason`. No error code."),
    Column("stop_string", TEXT, "The stop string that ended the answer."),
    Column("gateway_timeout", TEXT, "The gateway's own timeout that ended it, such as `envoy_route_timeout`."),
    Column("gateway_timeout_s", FLOAT, "The length of that timeout, where the gateway's record shows it."),
    Column("cached_tokens", INT, "Tokens of prompt that came from the prefix cache, where the usage gives them."),
    Column("reasoning_tokens", INT, "Tokens of reasoning, where the usage gives them."),
    Column("choices", INT, "Answers in the response. With several, the text columns describe the worst."),
    Column("chunks", INT, "Stream events that carried a delta."),
    Column("empty_tail_chunks", INT, "Stream events without text after the last one with text."),
    Column("tool_calls", INT, "Tool calls in the answer."),
    Column("has_nan_logprobs", FLAG, "Whether a returned log-probability is NaN."),
    Column("zero_tail_tokens", INT, "How many of the returned token ids, counted from the end, are 0."),
)

FEATURES = (
    Column("features_version", INT, "The version of the text features that follow. Null where no answer was seen."),
    Column("content_chars", INT, "Characters of answer text, without surrounding whitespace."),
    Column("reasoning_chars", INT, "Characters of reasoning, in its own field or in an unclosed thinking block."),
    Column("tail_field", TEXT, "Where the output ended: `content`, `reasoning` or `tool_arguments`."),
    Column("run_char", TEXT, "The character that the output ends on, where it repeats."),
    Column("run_chars", INT, "How often it repeats there."),
    Column("bang_run_chars", INT, "The longest run of `!` anywhere in the output, where it is 4 or more."),
    Column("has_bang_string", FLAG, "Whether a JSON string is nothing but `!`, or runs into many of them."),
    Column("whitespace_tail_chars", INT, "Whitespace characters that close the output."),
    Column("loop_period_chars", INT, "The length of the unit that repeats at the end."),
    Column("loop_chars", INT, "How many closing characters those repeats cover."),
    Column("is_counting_loop", FLAG, "Whether the repeats differ in a rising number."),
    Column("has_token_zero_loop", FLAG, "Whether the unit is a padding or unknown-token marker."),
    Column("compression_ratio", FLOAT, "Deflated size over size, for output that did not end by itself."),
    Column("script_switches", INT, "Changes of writing system inside words, in text of four or more systems."),
    Column("turn_marker", TEXT, "An end-of-turn marker or role name that more text follows."),
    Column("has_tool_markup", FLAG, "Whether the content holds a tool call as text."),
    Column("has_stray_think_end", FLAG, "Whether the content holds the end of some thinking, but not its start."),
    Column("has_think_block", FLAG, "Whether the content opens with a whole block of thinking, markers and all."),
    Column("garbled_chars", INT, "Replacement characters and raw byte-pair symbols in the text."),
    Column("starts_as_json", FLAG, "Whether the content opens a JSON object or array."),
    Column("is_json_broken", FLAG, "Whether content that had to be JSON does not parse."),
    Column("are_tool_arguments_broken", FLAG, "Whether a tool call's arguments do not parse."),
    Column("ends_sentence", FLAG, "Whether the output ends as a finished sentence or value does."),
    Column("excerpt", TEXT, 'The start and end of the output, or all of it with `store_text = "all"`.'),
)
