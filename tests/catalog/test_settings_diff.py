"""What differs between two runs."""

from llmortem.catalog.settings_diff import changed_settings


def test_between_two_engines_only_the_engine_is_a_change():
    run = {"model": "org/model", "version": None, "ready_at": 1}
    vllm = run | {"engine": "vllm", "args": '{"max_num_seqs": 8}'}
    sglang = run | {"engine": "sglang", "args": '{"base_gpu_id": 0}'}
    assert changed_settings(vllm, sglang) == [("engine", "vllm", "sglang")]
