"""diffusers models on the simulated device equal the plain ones on the CPU."""

import copy

import pytest
import torch

import sp_train
from sp_train.diffusion.model import SHARDING
from tests.diffusion.models import WAN, output_and_gradients, small
from tests.support.parity import assert_exact

pytestmark = pytest.mark.simulated


def add_rms_norm():
    """diffusers calls this operator of torch-npu by itself. The schema is that package's."""
    import torch_npu

    def rms_norm(x, gamma, epsilon=1e-6):
        scale = x.square().mean(-1, keepdim=True).add(epsilon).rsqrt()
        return x * scale * gamma, scale

    if not hasattr(torch_npu, "npu_rms_norm"):
        torch.library.define(
            "npu::npu_rms_norm", "(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)"
        )
        torch.library.impl("npu::npu_rms_norm", "CompositeImplicitAutograd", rms_norm)
        torch_npu.npu_rms_norm = torch.ops.npu.npu_rms_norm


def step(name, case):
    from torch_npu.operators import attention as operators

    sp_train.enable(tile_tokens=16, offload_activations=True)
    plain = small(name)
    model, inputs = sp_train.parallelize(copy.deepcopy(plain.model).to("npu")), plain.cases[case]
    model.train().enable_gradient_checkpointing()
    add_rms_norm()  # only now, since the check on the CPU must do without it
    on_device = {key: x.to("npu") if isinstance(x, torch.Tensor) else x for key, x in inputs.items()}
    operators.calls.clear()
    results = output_and_gradients(model, on_device)
    assert "npu_fusion_attention_grad" in operators.calls
    assert vars(model)[SHARDING].undivided == set()
    for got, wanted in zip(results, output_and_gradients(plain.model, inputs), strict=True):
        assert_exact({key: x.cpu() for key, x in got.items()}, wanted)


@pytest.mark.parametrize(
    ("name", "case"), [("HunyuanVideo15Transformer3DModel", "usual inputs"), (WAN, "a time step for each token")]
)
def test_a_step_is_exact(on_device, name, case):
    on_device(2, step, name, case)
