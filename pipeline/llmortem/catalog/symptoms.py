"""What can be seen to be wrong with a request."""

# In order of precedence: what the output looks like says more than how the request ended.
_MALFORMED_TEXT = {
    "character_run": "ran into a string of `!`",
    "token_zero": "sampled token 0 against all odds",
    "script_salad": "came out as a salad of scripts",
    "word_salad": "decayed into unrelated words",
    "ran_past_turn": "ran on past the end of the turn",
    "whitespace_runaway": "filled up with whitespace",
    "loop": "looped until stopped",
    "empty_tail": "went on generating invisible tokens",
    "empty_output": "generated tokens and no text",
}
_ERRORS = {
    "grammar_rejection": "had a token rejected by the grammar",
    "refused_in_benchmark": "got refused during a benchmark, whose figures leave them out",
    "refused": "got refused",
    "refused_without_reason": "got refused, for a reason that was not recorded",
    "connection_refused": "could not connect",
    "timeout": "timed out",
    "connection_lost": "lost the connection",
    "server_error": "failed with a server error",
    "aborted": "got aborted",
}
_MALFORMED_ANSWERS = {
    "reasoning_cut_off": "hit the token limit while still reasoning",
    "answer_in_reasoning": "ended with reasoning and no answer",
    "reasoning_in_answer": "had reasoning mixed into the answer",
    "hidden_answer": "ended normally with tokens billed and no text",
    "early_stop": "stopped at once without any text",
    "tool_call_as_text": "returned a tool call as plain text",
    "broken_tool_call": "returned tool arguments that are not JSON",
    "broken_json": "returned JSON that does not parse",
    "garbled_text": "returned garbled characters",
}
_CUT = {
    "cut_off": "got cut off at the token limit",
    "reached_limit": "used the whole token limit",
    "incomplete": "ended without a finish reason",
}
SYMPTOMS = _MALFORMED_TEXT | _ERRORS | _MALFORMED_ANSWERS | _CUT
"""Each symptom of a request, with words that follow "3 requests"."""
DEGENERATE = frozenset(_MALFORMED_TEXT | _MALFORMED_ANSWERS)

UNSERVED = frozenset({"timeout", "aborted"})
"""What a slow server does to requests."""
DROPPED = UNSERVED | {"connection_refused", "connection_lost", "server_error", "incomplete", "http_error", "dropped"}
"""What a dead server does to them."""
GARBAGE = frozenset({"character_run", "token_zero", "script_salad", "loop", "empty_output", "early_stop"})
"""What a model with damaged numbers produces."""
