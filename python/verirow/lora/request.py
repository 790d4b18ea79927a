"""Names the adapter that a request runs with."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """A LoRA adapter, which is loaded when a call first uses it.

    Attributes:
        lora_name: The adapter's name. While it is loaded, a body for `LLM.request` can give this as its `model`.
        lora_int_id: A new id, like a new path, loads the adapter anew under its name.
        lora_path: A folder or a Hub id.
        load_inplace: If true, every call that has this request reads the adapter's files again.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    load_inplace: bool = False
