"""Which tests run on the stand-in. A pattern is searched for in a test's node id."""

# The tests marked `gpu` that CI runs on it, beside those that are marked `standin` or use `card`.
# Compiling takes most of their time, so they are chosen to share kernels.
SAMPLE = (
    # The recurrence: each strategy with every option that it covers, a projection, norms, a cell.
    r"::test_each_strategy\[gpu-LSTM.*padded_to.*-cooperative",
    r"::test_cases\[gpu-LSTM.*padded_to=\(2, 0, 3\).*-float16",
    r"::test_cases\[gpu-LSTM.*proj_size.*joint.*-bfloat16",
    r"::test_cases\[gpu-GRU.*bidirectional.*lengths.*-float32",
    r"::test_cases\[gpu-GRUCell.*-float16",
    # Attention: both scores, many queries and one, grouped heads and offsets.
    r"::test_cases\[gpu-dot(?!.*group).*causal.*-bfloat16",
    r"::test_cases\[gpu-additive.*window=2.*-float32",
    r"::test_cases\[gpu-additive\(queries=1, keys=35.*-float16",
    r"::test_cases\[gpu-dot.*group=2.*-float16",
    r"::test_cases\[gpu-additive.*group=3.*-bfloat16",
    # The decoder, and the mix.
    r"::test_cases\[gpu-bahdanau\(\)-bfloat16",
    r"::test_cases\[gpu-luong.*-float32",
    r"::test_cases\[gpu-mix\(sources=9.*-bfloat16",
    r"::test_cases\[gpu-mix.*norm=token.*-float32",
    # Generated kernels: block-diagonal products, chained ones, and both persistent strategies.
    r"::test_cases\[gpu-SLSTM.*-float32",
    r"::test_cases\[gpu-CfC.*-bfloat16",
    r"::test_each_persistent_strategy\[gpu-(lstm-cooperative|spikes-resident)-float16",
    r"::test_each_operation_rounds_as_torchs_does\[gpu",
    r"::test_random_programs_on_triton\[gpu-0",
    # Streams, graphs and devices.
    r"::test_repeated_runs_and_a_second_stream.*hidden_size=64.*-resident",
    r"::test_both_passes_replay_in_a_cuda_graph.*hidden_size=64.*-resident",
    r"::test_a_graph_follows_its_lengths_and_resets\[gpu-stepwise",
    r"::test_a_device_that_is_not_the_current_one",
)

# And why.
NEED_A_REAL_CARD = {
    r"::test_inductor.*cuda": "the stand-in cannot run Inductor's code",
    r"::test_the_reference_runs_where_no_kernel_is_right\[gpu-True": "it cannot run torch.compile",
    r"::test_every_family_is_checked.*gpu-dot": "torch's own backward passes see CPU tensors",
    r"::test_on_a_card_it_is_torchs": "it cannot run torch.compile",
    r"::test_on_a_real_clock": "the timed samples would take minutes",
}
