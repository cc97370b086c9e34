from llmortem.align.launch import merge_settings


def test_a_rank_that_calls_itself_the_only_one_does_not_hide_data_parallelism():
    asked = ("args", "non-default args: {'model': 'm', 'data_parallel_size': 2, 'dtype': 'auto'}")
    resolved = ("config", "Initializing a V1 LLM engine (v0.19.0) with config: dtype=bfloat16, data_parallel_size=1")
    settings = merge_settings([asked, resolved])
    assert (settings["data_parallel_size"], settings["dtype"]) == (2, "bfloat16")
