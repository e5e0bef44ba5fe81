import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distgrow.config import ModelSettings
from distgrow.model import plain
from distgrow.model.encoder import Encoder


def encoder(fused, dim=12, heads=2, dropout=0.3):
    torch.manual_seed(0)
    settings = ModelSettings(dim=dim, layers=2, heads=heads, history=40, dropout=dropout, convolution=2)
    built = Encoder(settings, fused)
    built.taps.data.normal_(std=0.3)
    return built


@pytest.mark.parametrize(("dim", "heads", "bf16"), [(12, 2, False), (64, 1, True)])
@given(rows=st.integers(1, 5), length=st.integers(1, 40), dropout=st.sampled_from([0, 0.3]))
def test_the_fused_encoder_equals_the_plain_one(dim, heads, bf16, rows, length, dropout):
    rng = np.random.default_rng(length)
    user, keys = (rng.random((rows, length)) < 0.1).cumsum(1), rng.integers(0, 2**60, (rows, length))
    x, direction = torch.from_numpy(rng.normal(size=(2, rows, length, dim))).float()

    def outcome(fused, bf16):
        built, given = encoder(fused, dim, heads, dropout), x.clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            out = built(given, user, keys)
        (out * direction).sum().backward()
        with torch.inference_mode():
            last = built(x, user, last=True)
        return out.detach().float(), last, given.grad, *(p.grad for p in built.parameters())

    for found, wanted in zip(outcome(True, bf16), outcome(False, False), strict=True):
        assert (found - wanted).norm() <= (0.03 if bf16 else 1e-4) * wanted.norm() + 1e-5


def test_attention_is_torchs_with_positions_as_complex_turns():
    built, qkv = encoder(False), torch.randn(2, 9, 3, 2, 6)
    turns = torch.polar(torch.ones(()), torch.arange(9)[:, None] * 1000.0 ** -(torch.arange(3) / 3))
    query, key, value = qkv.permute(2, 0, 3, 1, 4).contiguous()
    query, key = (
        torch.view_as_real(torch.view_as_complex(x.unflatten(3, (3, 2))) * turns) for x in (query, key)
    )
    wanted = torch.nn.functional.scaled_dot_product_attention(
        query.flatten(3), key.flatten(3), value, is_causal=True
    )
    found = plain.attend(qkv, built.turns, plain.visibility(np.zeros((2, 9)), qkv), 9)
    torch.testing.assert_close(found, wanted.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("fused", [False, True])
def test_a_position_sees_neither_the_future_nor_another_user(fused):
    built, user, x = encoder(fused), np.array([[0, 0, 1, 1, 1, 1]]), torch.randn(1, 6, 12)
    torch.testing.assert_close(built(x, user)[:, 2:5], built(x[:, 2:5].clone(), user[:, 2:5]))
