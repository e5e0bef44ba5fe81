import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from distgrow.config import ModelSettings
from distgrow.model import plain
from distgrow.model.encoder import Encoder
from distgrow.model.ops import fused_ops, plain_ops

every_implementation = pytest.mark.parametrize("ops", [plain_ops, fused_ops])


def encoder(ops, dim=12, heads=2, dropout=0.3):
    torch.manual_seed(0)
    settings = ModelSettings(dim=dim, layers=2, heads=heads, history=40, dropout=dropout, convolution=2)
    built = Encoder(settings, ops())
    built.conv_weight.data.normal_(std=0.3)
    return built


@pytest.mark.parametrize(("dim", "heads", "bf16"), [(12, 2, False), (64, 1, True)])
@given(rows=st.integers(1, 5), length=st.integers(1, 40), dropout=st.sampled_from([0, 0.3]))
def test_the_fused_encoder_equals_the_plain_one(dim, heads, bf16, rows, length, dropout):
    rng = np.random.default_rng(length)
    segments = (rng.random((rows, length)) < 0.1).cumsum(1)
    keys = rng.integers(0, 2**60, (rows, length))
    x, direction = torch.from_numpy(rng.normal(size=(2, rows, length, dim))).float()

    def outcome(ops, bf16):
        built = encoder(ops, dim, heads, dropout)
        leaf = x.clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            out = built(leaf, segments, keys)
        (out * direction).sum().backward()
        with torch.inference_mode():
            last = built(x, segments, last=True)
        return out.detach().float(), last, leaf.grad, *(p.grad for p in built.parameters())

    tolerance = 0.03 if bf16 else 1e-4
    for found, wanted in zip(outcome(fused_ops, bf16), outcome(plain_ops, False), strict=True):
        assert (found - wanted).norm() <= tolerance * wanted.norm() + 1e-5


def test_attention_is_torchs_with_positions_as_complex_rotations():
    built = encoder(plain_ops)
    qkv = torch.randn(2, 9, 3, 2, 6)
    rotations = torch.polar(torch.ones(()), torch.arange(9)[:, None] * 1000.0 ** -(torch.arange(3) / 3))

    def rotated(x):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(3, (3, 2))) * rotations).flatten(3)

    query, key, value = qkv.permute(2, 0, 3, 1, 4).contiguous()
    wanted = F.scaled_dot_product_attention(rotated(query), rotated(key), value, is_causal=True)
    found = plain.attend(qkv, built.rope, plain.attention_mask(np.zeros((2, 9)), qkv), 9)
    torch.testing.assert_close(found, wanted.transpose(1, 2).flatten(2))


@every_implementation
def test_a_position_sees_neither_the_future_nor_another_user(ops):
    built = encoder(ops)
    segments = np.array([[0, 0, 1, 1, 1, 1]])
    x = torch.randn(1, 6, 12)
    torch.testing.assert_close(built(x, segments)[:, 2:5], built(x[:, 2:5].clone(), segments[:, 2:5]))


@every_implementation
def test_an_encoder_can_be_pickled(ops):
    built = encoder(ops)
    copy = pickle.loads(pickle.dumps(built))
    arguments = torch.randn(1, 6, 12), np.zeros((1, 6), np.int64)
    assert copy.ops == built.ops
    assert torch.equal(copy(*arguments), built(*arguments))
