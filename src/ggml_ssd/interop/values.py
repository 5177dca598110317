"""Has the library judge the indices of a GPU call, which its kernels could only ignore."""

import ctypes
from dataclasses import dataclass, field

import numpy as np

from ggml_ssd.interop import capi
from ggml_ssd.interop.frameworks import Framework, Layout


@dataclass(frozen=True)
class ValueCheck:
    """A call of one of the header's ggml_ssd_check_* functions, on copies of a device's arrays."""

    framework: Framework
    function: str
    params: ctypes.Structure
    arrays: dict[str, Layout]  # by their field in `params`
    names: dict[str, str] = field(default_factory=dict)  # for a field that the caller knows by another

    def __call__(self) -> None:
        """It waits for the current stream."""
        params = type(self.params).from_buffer_copy(self.params)
        copies = {name: np.ascontiguousarray(self.framework.download(each.array)) for name, each in self.arrays.items()}
        for name, copy in copies.items():
            setattr(params, name, copy.ctypes.data)
        try:
            getattr(capi.library(), self.function)(params)
        except capi.ArgumentError as error:
            name, _, cause = str(error).partition(":")
            raise capi.ArgumentError(f"{self.names.get(name, name)}:{cause}") from None
