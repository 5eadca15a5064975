"""A session: what every workflow does with a device, whatever kind it is."""

from deploykit.device.connection import Connection
from deploykit.device.runners.base import LoadedModel, Program
from deploykit.device.runners.vm import VmModel
from deploykit.device.transports.gpu.cuda import choose_dl_device, refuse_cuda_source

__all__ = ["LoadedModel", "Program", "Session"]


class Session(Connection):
    """A connection in which models can be loaded."""

    def load(self, program: Program) -> LoadedModel:
        refuse_cuda_source(program.library, program.profile)
        dl_device = choose_dl_device(self.client, program.profile, self.device)
        library, linking_seconds = self._load_library(program.library)
        return VmModel(self, program, library, dl_device, linking_seconds)
