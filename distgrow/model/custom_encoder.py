"""A user's own encoder, which the setting `model.encoder=package.module:Class` names.

The class is an `nn.Module`. It is made as `Class(settings)` from the `ModelSettings`, and called as
`encoder(x, segments)`: float32 inputs [rows, length, dim] and int64 segments [rows, length] give user
vectors [rows, length, dim]. docs/extending.md has the whole contract.
"""

import contextlib
import importlib
import os
import sys
import traceback
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from distgrow.config import ModelSettings
from distgrow.distributed.transfer import IndexArray, upload
from distgrow.errors import UserError

BUILT_IN = "transformer"


class CustomEncoder(nn.Module):
    """The user's module, behind the interface of the built-in `Encoder`."""

    is_capturable = False  # the module may read values on the host, which a CUDA graph cannot hold

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.name = settings.encoder
        with _working_folder_importable():
            module_class = _import_class(self.name)
            with _as_user_error(f"model.encoder={self.name} cannot be made from the model settings"):
                self.module = module_class(settings)
        self.register_state_dict_post_hook(_drop_tied_copies)

    def forward(
        self, x: Tensor, segments: IndexArray, keys: IndexArray | None = None, last: bool = False
    ) -> Tensor:
        """As `Encoder.forward`. The module is in training mode only when given `keys`."""
        self.module.train(keys is not None)
        randomness = contextlib.nullcontext() if keys is None else _seeded(int(keys[0, 0]), x.device)
        with randomness, torch.autocast(x.device.type, enabled=False):
            user = self.module(x.float(), upload(segments, x.device).long())
        if not isinstance(user, Tensor) or user.shape != x.shape:
            found = (
                f"the shape {list(user.shape)}" if isinstance(user, Tensor) else f"a {type(user).__name__}"
            )
            raise UserError(
                f"model.encoder={self.name} must return one tensor of its input's shape, "
                f"[rows, length, dim] = {list(x.shape)}, but it returned {found}."
            )
        return (user[:, -1:] if last else user).float()


def check_encoder(settings: ModelSettings) -> None:
    """Make the user's encoder and call it once, so that a mistake shows before a run is begun."""
    if settings.encoder == BUILT_IN:
        return
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        encoder = CustomEncoder(settings)
        x = torch.randn(2, settings.history, settings.dim)
        segments = torch.zeros(2, settings.history, dtype=torch.int64)
        with _as_user_error(f"model.encoder={settings.encoder} fails on inputs of the shape {list(x.shape)}"):
            encoder(x, segments)
    for name, value in encoder.module.state_dict().items():
        if not isinstance(value, Tensor):
            raise UserError(f"A checkpoint holds only tensors, but {name} of {settings.encoder} is not one.")


def _import_class(name: str) -> type[nn.Module]:
    """The name may come from a run folder, so nothing but a subclass of `nn.Module` is ever returned."""
    module_name, _, class_name = name.partition(":")
    module_parts = module_name.split(".")
    if not all(part.isidentifier() for part in [*module_parts, class_name]):
        raise UserError(f"model.encoder must be {BUILT_IN} or package.module:Class, not {name!r}.")
    if "__main__" in module_parts:
        raise UserError(
            f"model.encoder={name} names a script, which workers and later commands cannot import. "
            "Move the class into a module of its own."
        )
    problem = f"model.encoder={name} cannot be imported from the installed packages or the working folder"
    with _as_user_error(problem):
        module = importlib.import_module(module_name)
    found = getattr(module, class_name, None)
    if found is None:
        raise UserError(f"model.encoder={name}: the module {module_name} has no {class_name}.")
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UserError(f"model.encoder={name} is not a subclass of torch.nn.Module.")
    return found


@contextlib.contextmanager
def _working_folder_importable() -> Iterator[None]:
    """The folder comes last, so that none of its files hides an installed package."""
    folder = os.getcwd()
    importlib.invalidate_caches()  # the module may have been written since Python last listed the folder
    if folder in sys.path:
        yield
        return
    sys.path.append(folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


@contextlib.contextmanager
def _as_user_error(problem: str) -> Iterator[None]:
    """Turn a failure of the user's code into one message, which says where in that code it happened."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{problem}: {type(error).__name__}: {error}{_users_line(error)}") from error


def _users_line(error: Exception) -> str:
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("distgrow", "torch", *sys.stdlib_module_names):
            return f" ({frame.f_code.co_filename}, line {line})"
    return ""


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Random numbers that follow from the batch, so a resumed run repeats them and the caller's are kept."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield


def _drop_tied_copies(
    encoder: nn.Module, state: dict[str, Tensor], prefix: str, metadata: dict[str, object]
) -> None:
    """Keep a tensor that several layers share under its first name only: safetensors refuses the others."""
    every_name = [
        *encoder.named_parameters(remove_duplicate=False),
        *encoder.named_buffers(remove_duplicate=False),
    ]
    seen = set()
    for name, tensor in every_name:
        if id(tensor) in seen:
            state.pop(prefix + name, None)
        elif prefix + name in state:
            seen.add(id(tensor))
