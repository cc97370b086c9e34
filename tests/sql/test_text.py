import html

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmortem.text.escaping import markdown_block, markdown_text, plain

markdown = pytest.importorskip("markdown_it").MarkdownIt("commonmark").enable(["table", "strikethrough"])
TRICKY = st.lists(st.sampled_from([*"\\`*_[]()<>|~&#!-+=.1a \n", "```", "---", "&lt;", "<b>", "http://"])).map("".join)


def test_controls_are_spelled_out():
    assert plain("a\x1b[2J\r\x9b\u202e\ud800\n\té") == "a\\x1b[2J\\r\\x9b\\u202e\\ud800\n\té"


@settings(deadline=None, derandomize=True, max_examples=400)
@given(TRICKY.filter(str.strip))
def test_any_text_stays_text_in_markdown(text):
    shown, escaped = html.escape(" ".join(text.split())), markdown_text(text)
    for source, element in (
        (escaped, "p"),
        (f"- {escaped}", "li"),
        (f"# {escaped}", "h1"),
        (f"|a|\n|-|\n| {escaped} |", "td"),
    ):
        assert f"<{element}>{shown}</{element}>" in markdown.render(source).replace("\u2060", "")
    assert (
        markdown.render(markdown_block(text))
        == f'<pre><code class="language-text">{html.escape(text)}\n</code></pre>\n'
    )


def test_names_stay_readable_and_nobody_is_pinged():
    assert markdown_text("kv_cache_exhaustion on chat-0") == "kv_cache_exhaustion on chat-0"
    assert markdown_text("@channel http://a.example") == "@\u2060channel http:\u2060//a.example"
