"""How one layer is quantized."""

from dataclasses import dataclass


@dataclass(frozen=True)
class QuantScheme:
    """The tensors that a checkpoint keeps beside an int8 weight."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    @property
    def is_static(self) -> bool:
        """Whether inputs have a calibrated scale. Otherwise each token gets its own."""
        return "input_scale" in self.required
