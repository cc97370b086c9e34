"""Every signature's examples go through the real log reader, and healthy logs through every signature."""

import json
import re

import pytest

from llmortem.catalog import CAUSES, Run
from llmortem.catalog.matcher import SeenError, current_matcher, harmless_signatures, literals_of
from llmortem.catalog.reading import code_names, codes_in
from llmortem.catalog.tracebacks import parse_error
from llmortem.detect.errors import with_derived
from tests.lakes import CAPTURE, analyse
from tests.telemetry import Log

SIGNATURES = {f"{cause.id}.{entry.id}": entry for cause in CAUSES.values() for entry in cause.signatures}
SIGNATURES |= {f"harmless.{entry.id}": entry for entry in harmless_signatures()}
EXAMPLES = list(dict.fromkeys(text for entry in SIGNATURES.values() for text in (*entry.matches, *entry.never_matches)))
STAGES = ("starting", "serving", "handling_request")


@pytest.fixture(scope="module")
def as_read(tmp_path_factory):
    """Each example as the lake holds it, after a server logged it."""
    folder, log = tmp_path_factory.mktemp("examples"), Log()
    for second, text in enumerate(EXAMPLES):
        log.say(second, text, "ERROR")
    sql = analyse(folder / "lake", log.save(folder / "server.log"))
    messages = sql(
        "select string_agg(message, chr(10) order by line) from log_events group by logged_at order by logged_at"
    )
    return {text: message for text, (message,) in zip(EXAMPLES, messages, strict=True)}


def fitting(message, signature):
    stage = next((phase for phase in signature.phases if phase in STAGES), None)
    run = Run({"args": json.dumps(dict.fromkeys(signature.settings, True))})
    return list(current_matcher().matches(SeenError(message, run, stage)))


@pytest.mark.parametrize("rule", SIGNATURES)
def test_a_signature_wins_its_examples_and_none_of_its_near_misses(as_read, rule):
    signature = SIGNATURES[rule]
    assert signature.matches
    for text in signature.matches:
        matches = fitting(as_read[text], signature)
        # A refusal in a start that fails is a fault, so the two may share their words.
        if "starting" in signature.phases:
            matches = [match for match in matches if match.signature.effect != "refusal"]
        assert [match.rule for match in matches][:1] == [rule], text
    for text in signature.never_matches:
        assert rule not in [match.rule for match in fitting(as_read[text], signature)], text
    for wording in signature.wordings:
        assert any(re.search(wording, parse_error(text).text, re.M) for text in signature.matches), wording


@pytest.mark.parametrize("rule", [rule for rule, entry in SIGNATURES.items() if entry.advice])
def test_a_signatures_advice_can_be_filled_in_from_an_example(as_read, rule):
    signature, run = SIGNATURES[rule], Run({"engine": SIGNATURES[rule].engine or "vllm"})
    matches = [match for text in signature.matches for match in fitting(as_read[text], signature) if match.rule == rule]
    found = [json.loads(with_derived(match.cause, match.parameters)) for match in matches]
    assert any(advice.worded_for(run, parameters) for advice in signature.advice for parameters in found)


def test_no_signature_fits_a_line_of_a_healthy_start():
    lines = (CAPTURE / "server.log").read_text().splitlines()
    healthy = {line.partition("] ")[2] or line for line in lines if "Failed to advance FSM" not in line}
    assert len(healthy) > 100
    best = {line: next(current_matcher().matches(SeenError(line, Run())), None) for line in healthy}
    assert {line: match.rule for line, match in best.items() if match and match.cause} == {}


def test_a_signature_tests_only_codes_that_can_be_read():
    printed = {"errno": "[Errno {}]", "cuda": "Cuda failure {}", "xid": "Xid (PCI:0): {}", "ascend": "error code is {}"}
    printed |= {"level_zero": "Native API returns: {}", "signal": "exit code: -{}"}
    named = set(codes_in(parse_error("\n".join(code_names()))))
    for code in {code for entry in SIGNATURES.values() for code in entry.codes} - named:
        vendor, number = code.split()
        assert code in codes_in(parse_error(printed[vendor].format(number)))


@pytest.mark.parametrize(
    ("pattern", "literals"),
    [
        (r"Free memory on device \((\d+)\)", ["free memory on device "]),
        ("errors? for (?:a|b)|No such [a-z]+", ["error", "no such "]),
        (r"(?i)Rate limit\.", ["rate limit"]),
        (r"(?:CUDA|HIP) \w+", None),
    ],
)
def test_the_prefilter_asks_only_for_words_that_every_match_holds(pattern, literals):
    assert literals_of(pattern) == literals
