"""What the step that killed an engine held, from the dump that vLLM's scheduler logs before it dies."""

import re

from llmortem.text.words import count

DUMP = "Dumping scheduler output"
_SCHEDULED = re.compile(r"num_scheduled_tokens=\{([^{}]*)\}")
_ENTRY = re.compile(r"""['"]?([\w.:-]{1,100})['"]?: ?(\d{1,9})""")
# These make a request need memory or code that most do not.
_COSTLY_OPTIONS = {
    r"\bprompt_logprobs=(\d{1,6})": "prompt_logprobs={}",
    r"mm_(?:features|inputs|kwargs)=\[[^\]]": "images or other media",
    r"(?:structured_outputs|guided_decoding)=[A-Z]\w+Params": "structured output",
    r"lora_request=LoRA": "a LoRA adapter",
}


def describe_step(dump: str) -> str | None:
    """Words that follow "The step that failed held". They name the request with the most tokens in it."""
    scheduled = _SCHEDULED.search(dump)
    tokens = {name: int(number) for name, number in _ENTRY.findall(scheduled[1] if scheduled else "")}
    if not tokens:
        return None
    largest = max(tokens, key=tokens.__getitem__)
    details = next((part for part in dump.split("NewRequestData(")[1:] if largest in part.partition(",")[0]), "")
    length = re.search(r"prompt_token_ids_len=(\d{1,9})", details)
    traits = [count(int(length[1]), "prompt token")] if length else []
    traits += [
        words.format(*found.groups()) for sign, words in _COSTLY_OPTIONS.items() if (found := re.search(sign, details))
    ]
    request = f"{largest}, with {' and '.join(traits)}" if traits else largest
    if len(tokens) == 1:
        return f"one request, {request}"
    held = f"{count(len(tokens), 'request')} and {count(sum(tokens.values()), 'token')}"
    return f"{held}; the largest was {request}" if traits else held
