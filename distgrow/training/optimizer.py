"""The optimizer of the dense part: torch's AdamW, with state that any number of workers can load."""

import torch
from torch import Tensor, nn

BETAS = (0.9, 0.98)
WEIGHT_DECAY = 0.01
MOMENTS = ("exp_avg", "exp_avg_sq")
OptimizerState = dict[str, Tensor]  # `steps`, and `MOMENT.PARAMETER` for each moment of each parameter


def adamw(module: nn.Module, capturable: bool = False) -> torch.optim.AdamW:
    """A `capturable` one keeps its rate on the device, so that a CUDA graph can hold its step."""
    parameters = trained_parameters(module).values()
    lr = next(iter(parameters)).new_zeros(()) if capturable else 0.0
    return torch.optim.AdamW(
        parameters, lr, BETAS, weight_decay=WEIGHT_DECAY, fused=True, capturable=capturable
    )


def trained_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def initial_state(module: nn.Module) -> OptimizerState:
    state = {"steps": torch.zeros((), dtype=torch.int64)}
    for name, parameter in trained_parameters(module).items():
        for moment in MOMENTS:
            state[f"{moment}.{name}"] = torch.zeros_like(parameter)
    return state


class DenseOptimizer:
    """AdamW on a lone worker's dense parameters. It must be made once the weights are loaded."""

    def __init__(self, module: nn.Module, capturable: bool = False) -> None:
        self.parameters = trained_parameters(module)
        self.adamw = adamw(module, capturable)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, lr: float | Tensor) -> None:
        """Update the parameters, and clear their gradients."""
        self._set_lr(lr)
        for parameter in self.parameters.values():
            if parameter.grad is None:  # as among several workers, where it gets zeros
                parameter.grad = torch.zeros_like(parameter)
        self.adamw.step()
        self.adamw.zero_grad()

    def state_dict(self) -> OptimizerState:
        """Whole, on every worker. Every worker must call it."""
        steps = next(iter(self.adamw.state.values()))["step"]
        state = {"steps": steps.long()}
        for name, parameter in self.parameters.items():
            for moment in MOMENTS:
                state[f"{moment}.{name}"] = self._get_moment(parameter, moment)
        return state

    def load_state_dict(self, state: OptimizerState) -> None:
        # AdamW makes its state at its first step. This one moves no weight.
        self.backward(torch.stack([parameter.sum() for parameter in self.parameters.values()]).sum())
        self.step(0.0)
        for own in self.adamw.state.values():
            own["step"].copy_(state["steps"])
        for name, parameter in self.parameters.items():
            for moment in MOMENTS:
                self._set_moment(parameter, moment, state[f"{moment}.{name}"])

    def _set_lr(self, lr: float | Tensor) -> None:
        (group,) = self.adamw.param_groups
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(lr)
        else:
            group["lr"] = float(lr)

    def _get_moment(self, parameter: Tensor, moment: str) -> Tensor:
        return self.adamw.state[parameter][moment]

    def _set_moment(self, parameter: Tensor, moment: str, value: Tensor) -> None:
        self.adamw.state[parameter][moment].copy_(value)
