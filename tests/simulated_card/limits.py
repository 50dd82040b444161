"""The tests marked `gpu` that do not run on the simulated card. A new one can also be marked `real_gpu`."""

import re

# Maps a pattern of test names to what those tests need from a real card.
_NEEDS_REAL_CARD = {
    "cuda_graph": "CUDA graphs",
    "dali": "DALI's GPU code",
    "faiss": "FAISS's GPU code",
    "test_auto_under_inductor|test_compiles_as_one_graph": "the compiler",
    "test_far_less_than_one_matrix_of_pairs|test_images_past_two_gibibytes": "a card's memory",
    "test_a_gpu_follows_the_reference|test_auto_takes_triton_on_a_card|test_whole_banks": "a card's speed",
}
# These take minutes together, and quicker tests place the same tensors.
_SLOW = r"mmd/test_values\.py.*triton|test_mixed_precision_trains_a_gpu_model|never_synchronise.*(fp16|shot)"


def reason_to_skip(item):
    if item.get_closest_marker("real_gpu"):
        return "needs a real CUDA device"
    if item.get_closest_marker("gpu"):
        for pattern, need in _NEEDS_REAL_CARD.items():
            if re.search(pattern, item.name):
                return f"needs a real CUDA device, for {need}"
        if re.search(_SLOW, item.nodeid) and "gpu" not in item.config.option.markexpr:
            return "slow on the simulated card: `pytest -m gpu` runs it"
    return None
