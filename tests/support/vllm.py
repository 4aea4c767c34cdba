"""A stand-in for a vLLM server and TRL's client of it. It opens no connection."""

import random
from contextlib import contextmanager
from unittest import mock


class VLLMServer:
    """Notes what it is asked and sent. `answer(prompt_ids, sample)` gives a completion; by default, random tokens."""

    def __init__(self, answer=None):
        self.requests, self.weights = [], {}
        self._random = random.Random(0)
        self._answer = answer or (lambda *_: self._random.choices(range(5, 90), k=self._random.randint(1, 4)))

    def init_communicator(self, device):
        pass

    def reset_prefix_cache(self):
        pass

    def reset_encoder_cache(self):
        pass

    def get_server_info(self):
        return {"model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}}

    def update_named_params(self, metadata, parameters):
        self.weights = {name: weight.clone() for name, weight in parameters}

    def generate(self, prompts, n, **_):
        self.requests.append((prompts, n))
        completions = [self._answer(prompt, sample) for prompt in prompts for sample in range(n)]
        logprobs = [[[-5.5]] * len(completion) for completion in completions]
        return {"prompt_ids": prompts, "completion_ids": completions, "logprobs": logprobs}


@contextmanager
def serving(server):
    """Inside, TRL finds vLLM 0.32 installed, and its client is `server`. Later releases send weights only over NCCL."""
    names = {"is_vllm_available": lambda min_version="0": min_version < "0.33", "VLLMClient": lambda **_: server}
    with mock.patch.multiple("trl.generation.vllm_generation", **names):
        yield server
