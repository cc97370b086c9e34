import pytest

from llmortem.catalog import CAUSES, Run
from llmortem.catalog.model import Sign


@pytest.mark.parametrize("cause", CAUSES.values(), ids=CAUSES)
def test_a_cause_names_only_causes_that_exist_and_advises_without_a_log(cause):
    assert {*(other.cause for other in cause.look_alikes), *cause.yields_to} <= set(CAUSES) - {cause.id}
    assert cause.next_step(Run())
    assert "None" not in cause.next_step(Run())


def test_advice_is_in_the_servers_own_flags_and_version():
    def advice(cause, **row):
        return CAUSES[cause].next_step(Run({"engine": "vllm", **row}))

    assert "--max-num-seqs (now 4)" in advice("concurrency_cap", max_num_seqs=4)
    assert "--dtype bfloat16" in advice("numerical_corruption", args='{"dtype": "float16"}')
    assert "--structured-outputs-config" in advice("grammar_whitespace_runaway", version="0.15.0")
    assert "--guided-decoding-backend" in advice("grammar_whitespace_runaway", version="0.9.1")


@pytest.mark.parametrize(("ranks", "flag"), [(2, "--data-parallel-size (now 2)"), (1, "--tensor-parallel-size")])
def test_too_few_gpus_names_the_parallelism_that_is_in_use(ranks, flag):
    run = Run({"engine": "vllm", "args": f'{{"data_parallel_size": {ranks}}}'})
    assert flag in CAUSES["bad_configuration"].next_step(run, [Sign("bad_configuration.too_few_gpus", {})])
