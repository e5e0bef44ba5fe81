"""The network of Equation 12: the log preference ratio of row y is s[y] = e_y · MLP(e_{x_t}, t, u)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FREQUENCIES = 8  # of the sines and cosines that encode t


class RatioMLP(nn.Module):
    """The MLP, with one hidden layer. Each input has its own projection, so ranking can reuse them."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        hidden = 2 * dim
        self.non_preference = nn.Parameter(torch.zeros(dim))  # φ, which stands for no user in particular
        self.item_proj = nn.Linear(dim, hidden, bias=False)
        self.user_proj = nn.Linear(dim, hidden, bias=False)
        self.time_proj = nn.Linear(2 * _FREQUENCIES, hidden)
        self.out_proj = nn.Linear(hidden, dim)

    def project_time(self, t: Tensor) -> Tensor:
        """[...] → [..., hidden]."""
        angles = t[..., None] * torch.arange(1, _FREQUENCIES + 1, device=t.device) * (torch.pi / 2)
        return self.time_proj(torch.cat([angles.sin(), angles.cos()], -1))

    def forward(self, faded: Tensor, t: Tensor, user: Tensor) -> Tensor:
        """The query [..., dim] for the vector of x_t [..., dim], the time [...] and the user [..., dim]."""
        hidden = F.gelu(self.item_proj(faded) + self.project_time(t) + self.user_proj(user))
        return self.out_proj(hidden).float()
