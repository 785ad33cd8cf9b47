"""An op taken apart, as a file holds it, and put together again."""

from dataclasses import dataclass
from typing import Any, Self

from nnops.graph import Tensor, Variable
from nnops.module import calling, structure
from nnops.module.op import Op


@dataclass
class Parts:
    name: str
    trainable: bool
    params: dict[str, Tensor]
    slots: dict[str, Op | Variable]
    attached: list[Variable]
    called: list[Op]
    input: Any
    output: Any

    @classmethod
    def of(cls, op: Op) -> Self:
        record, slots = op._record, structure.child_slots(op) | structure.variable_slots(op)
        held = (record.params, slots, record.attached, record.called)
        return cls(op.name, record.trainable, *held, record.input, record.output)

    def put_into(self, op: Op) -> None:
        """`op` is newly made. Its `_initialize` asks for each parameter, and allocates nothing."""
        record = op._record
        op.name = self.name
        structure.replace_slots(op, self.slots)
        if self.input is not None:
            record.saved_params = self.params
            with calling.entered(op):
                calling.build(op, self.input)
            record.saved_params = None
            structure.replace_slots(op, self.slots)
        record.params, record.attached, record.called = self.params, self.attached, self.called
        record.output, record.trainable = self.output, self.trainable
