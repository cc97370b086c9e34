"""`llmortem mcp`."""

from llmortem.cli.options import ConfigOption, LakeOption, open_project


def mcp(lake: LakeOption = None, config: ConfigOption = None) -> None:
    """Serve the lake to an AI assistant. This is a read-only MCP server on standard input and output."""
    from llmortem.cli.mcp_answers import Answers
    from llmortem.cli.mcp_server import build_server

    store, _ = open_project(lake, config)
    build_server(Answers(store.root, config)).run("stdio")
