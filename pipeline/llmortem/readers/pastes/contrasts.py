"""What a report sets against its fault: what it works without, what it happens only with, and what was ruled out."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from llmortem.catalog.described import spelled_out
from llmortem.catalog.names import is_engines_flag
from llmortem.catalog.suspects import suspects
from llmortem.readers.pastes.sentences import Sentence, lead_of, title_of

CLAUSE_END = re.compile(r"(?i)[,;(]\s?|\b(?:but|while|whereas|however)\b")
_TURN = re.compile(
    r"(?i)[;；]|[,(]?\s?\b(?:but|while|whereas|however|although)\b|但是?|(?=\([^()]*\b(?:works?|fine)\b)"
)
_WENT_WELL = re.compile(
    r"(?i)\b(?:work(?:s|ed|ing)?|fine|ok(?:ay)?|good|stabl[ey]|correct(?:ly)?|normal(?:ly)?|unaffected|coherent"
    r"|helps|helped|passes|succeeds|as expected|(?<=is )right|no longer (?:happens|occurs|hangs|crashes)"
    r"|no (?:such )?(?:issue|problem)s?|workaround|(?:go(?:es)?|went) away|disappear\w*|restore[sd]|recover(?:s|ed)"
    r"|(?:fix(?:es|ed)|(?:re)?solve[sd]|cures|avoids|eliminates) (?:it|this|the)|is (?:fixed|resolved|gone))\b"
    r"|(?:\bnot|n't) (?:happen|occur|reproduce)|正常|✅"
)
_WENT_BADLY = re.compile(
    r"(?i)(?:\bnot|n't|no longer|never|stop(?:ped|s)|fail\w* to) (?:\w+ ){0,2}"
    r"(?:work|ok|fine|stable|correct|normal|coherent|help|fix|(?:re)?solve|as expected|right)"
    r"|\b(?:nothing|neither|none)\b|\bshould\b|\bexpected\W*:|不正常|❌"
)
_RULED_OUT = re.compile(
    r"(?i)regardless|ruled? out|with (?:and|or) without|(?:un|not )related to|independent of|no (?:effect|difference)"
    r"|(?:\bnot|n't) (?:help|fix|matter|(?:re)?solve)|\b(?:still|also|even|persists?)\b.*\b(?:without|disabl)"
    r"|\b(?:without|disabl).*\b(?:still|persists?|too)\b|\btried\b"
)
_ONLY_WITH = re.compile(
    r"(?i)\bonly (?:\w+ ){0,2}(?:when|with|if|under|for)\b|\b(?:happens|occurs|appears) (?:when|with)\b"
    r"|(?:caused|triggered) by|specific to|\b(?:when|after|once) (?:\w+ )?(?:enabl|turn\w* on|add|using)"
)
_OFF_BEFORE = re.compile(
    r"(?i)(?:\b(?:without|w/o|no|non|disabl\w+|remov\w+|drop\w*|unset\w*|omit\w*|(?:turn|switch)\w* off"
    r"|not? (?:us|enabl|set)\w+)|关闭|去掉)(?:[\W_]+(?:the|any|explicit|using|enabl\w+|use|VLLM|SGLANG|ROCM))*[\W_]*$"
)
_OFF_AFTER = re.compile(
    r"(?i)[\w-]*\W{0,3}(?:is |are |was |turned )*(?:disabled|off|removed)\b"
    r"|\w*`?\s?[=:]\s?(?:0|false)\b"
)
_SETTING = re.compile(
    r"(?<![\w-])--[a-z][\w.-]{2,60}\w(?:[= ](?:\d[\d.]*\b|[A-Za-z]+[_\d]\w*|\w+(?=[`)])|\w+(?= --)))?"
    r"|\b(?:VLLM|SGLANG|SGL|NCCL|TORCH|PYTORCH|CUDA|OMP)_(?!VISIBLE)[A-Z\d_]+=[\w.:-]{0,30}\w"
    r"|\b(?:FLASHINFER(?:_MLA)?|(?:FLASH|TRITON|ROCM)_(?:ATTN|MLA))\b"
)
_DOUBT = re.compile(r"(?i)(?:\bnot|n't)\b(?! (?:happen|occur|reproduce))|\b(?:prevent|ensure|masks|correctly \w+s\b)")
_SWITCH = re.compile(r"--(?:no|disable|enable|enforce|skip)-")
_NEEDED = re.compile(r"parser|model|tool.choice|template|trust|determinis")
_DOES_NOTHING = re.compile(r"(?i)\W+(?:is |are |does |do |has )?(?:not?\b|doesn.t|ignored)")
# A sentence with more settings than this recites a command.
_MOST_SETTINGS = 2
_UNQUANTIZED = re.compile(r"(?i)\b(?:bf16|bfloat16|fp16|unquanti[sz]ed|non-quanti[sz]ed|full.precision)\b(?![ _-]KV)")
_PACKAGE = (
    r"(transformers|(?:py)?torch|numpy|triton|flashinfer|pydantic|huggingface.hub|deep_?gemm|xgrammar|lmcache|aiter"
    r"|tilelang|mistral.common|compressed.tensors|sgl.kernel|flash.attn)"
)
_ITS_VERSION = re.compile(
    rf"(?i)\b{_PACKAGE}\W{{1,5}}(?:versions?\W{{1,3}})?(?:v\d|\d\.[\dx]|[45]\b)"
    rf"|\b(?:version of|latest|newe[rs]t?|older|(?:up|down)grad\w+(?: of)?|(?:in|not )compatible with) \W?{_PACKAGE}"
)
_CHANGED = re.compile(
    r"(?i)\b(?:since|chang(?:e[sd]|ing)|added|removed|renamed|introduc\w+|breaks|broke\w*|stems|caused by|due to"
    r"|no longer|incompatib\w+|not compatible)\b"
)


class Contrast(NamedTuple):
    blamed: list[str]
    """Ids from suspects.toml, the most suspect first."""
    works: str | None
    """Such as "with --enforce-eager"."""


def clauses_of(text: str) -> list[str]:
    return _TURN.split(text.replace("**", ""))


def went_well(clause: str) -> bool:
    return bool(_WENT_WELL.search(clause)) and not _WENT_BADLY.search(clause)


def contrast_in(sentences: list[Sentence]) -> Contrast:
    title = title_of(sentences)
    shown, named, cleared, works = set[str](), set[str](), set[str](), list[str]()
    is_fine_unquantized = any(re.search(r"(?i)\bthan\b", s.text) and _UNQUANTIZED.search(s.text) for s in title)
    failing = " ".join(part for sentence in title for part in clauses_of(sentence.text) if not went_well(part))
    for sentence in sentences:
        for clause in clauses_of(sentence.text):
            if _RULED_OUT.search(clause):
                cleared |= {name for name, _ in _mentions(clause)}
            elif went_well(clause):
                shown |= {name for name, is_on in _mentions(clause) if not is_on}
                is_fine_unquantized |= bool(_UNQUANTIZED.search(clause))
                is_complaint = sentence in title and not failing.strip()
                works += [] if is_complaint or _DOUBT.search(clause) else _settings(clause, failing)
            elif only := _ONLY_WITH.search(clause):
                after = {name for name, is_on in _mentions(clause[only.start() :]) if is_on}
                shown |= after if sentence in title else set()
                named |= {name for name, is_on in _mentions(clause) if is_on}
            elif sentence in title:
                named |= {name for name, is_on in _mentions(clause) if is_on}
    titled = named & {name for sentence in title for name, _ in _mentions(sentence.text)}
    if all(suspects()[name].is_usual for name in named | shown):
        named |= _beside_symptom(lead_of(sentences))
    if is_fine_unquantized and "small_cache" not in named | shown:
        said = (sentence.text.replace("-", " ") for sentence in sentences)
        shown |= {name for text in said for name, _ in _mentions(text) if name == "small_weights"}
    blamed = (name for name in suspects() if name in shown | titled | (named - cleared))
    ranked = sorted(blamed, key=lambda name: (name not in titled, name not in shown, suspects()[name].is_usual))
    if ranked and suspects()[ranked[0]].is_usual and ranked[0] not in shown:
        ranked.sort(key=lambda name: suspects()[name].is_usual)
    return Contrast(ranked, works[0] if works else None)


def _beside_symptom(lead: list[Sentence]) -> set[str]:
    """The features in the clause that first states the symptom, as in "with LoRA the answers are garbled"."""
    clauses = (clause for sentence in lead for clause in clauses_of(sentence.text) if not went_well(clause))
    stating = next((clause for clause in clauses if re.search(spelled_out("(?i)<<symptom>>"), clause)), "")
    names = {name for name, is_on in _mentions(stating) if is_on and not suspects()[name].is_usual}
    return names if len(names) <= _MOST_SETTINGS else set()


def blamed_flag(sentences: list[Sentence]) -> str | None:
    """A flag or variable that the title names as being on, unless it is a parser's, the model's or a suspect's size."""
    for sentence in title_of(sentences):
        for found in _SETTING.finditer(sentence.text):
            name = re.split("[ =]", found[0])[0]
            if _NEEDED.search(name) or _is_off_before(sentence.text, found):
                continue
            is_flag = is_engines_flag(name) and (name.startswith("--enable") or not any(_mentions(name)))
            is_setting = is_flag if name.startswith("--") else found[0].endswith("=1") and not went_well(sentence.text)
            if is_setting and not _DOES_NOTHING.match(sentence.text, found.end()):
                return name
    return None


def blamed_package(sentences: list[Sentence]) -> str | None:
    """A dependency whose version stands in the title, or beside a change. Most reports merely list their versions."""
    title = title_of(sentences)
    said = (s.text for s in sentences if s in title or (_CHANGED.search(s.text) and not _RULED_OUT.search(s.text)))
    return next((found[found.lastindex or 0].lower() for text in said if (found := _ITS_VERSION.search(text))), None)


def _mentions(clause: str) -> Iterator[tuple[str, bool]]:
    """Each suspect that a clause names, and whether it is on there."""
    for name, suspect in suspects().items():
        if found := re.search(f"(?i){suspect.words}", clause):
            is_on = not (_is_off_before(clause, found) or _OFF_AFTER.match(clause, found.end()))
            # "FlashInfer MoE" does not name FlashInfer's attention too.
            clause = clause.replace(found[0], "…")
            yield name, is_on
            if name == "eager":
                yield "graphs", not is_on


def _is_off_before(clause: str, found: re.Match[str]) -> bool:
    return bool(_OFF_BEFORE.search(clause[max(found.start() - 60, 0) : found.start()]))


def _settings(clause: str, failing: str) -> list[str]:
    """Nothing unless each can be typed as it stands, and is not what the title says is `failing`."""
    said, blamed = [], {name for name, is_on in _mentions(failing) if is_on}
    for found in _SETTING.finditer(clause):
        name, *value = re.split("[ =]", found[0])
        is_off = _is_off_before(clause, found)
        if name.startswith("--") and not (is_engines_flag(name) and (value or is_off or _SWITCH.match(name))):
            return []
        is_spread = "parallel" in name and value != ["1"] and not blamed.isdisjoint(dict(_mentions(name)))
        if not is_off and (is_spread or (value and found[0] in failing)):
            return []
        said.append(f"{'without' if is_off else 'with'} {found[0]}")
    return [(" or " if " or " in clause else " and ").join(said)] if 0 < len(said) <= _MOST_SETTINGS else []
