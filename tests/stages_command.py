"""`llmortem`, but `run` calls the stages alone. Without the checks and the report, a scored case costs a third.

../shared/score --cli '.venv/bin/python -m tests.stages_command'
"""

import sys

if __name__ == "__main__":
    match sys.argv[1:]:
        case ["run", path, "--lake", lake]:
            from tests.lakes import analyse

            analyse(lake, path)
        case _:
            from llmortem.cli.app import main

            main()
