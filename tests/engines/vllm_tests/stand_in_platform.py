"""A vLLM platform of plain CPU tensors. vLLM's own CPU platform needs kernels that PyPI lacks."""

from vllm.platforms.interface import Platform, PlatformEnum


class StandInPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def set_device(cls, device):
        pass

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def is_pin_memory_available(cls):
        return False


def register():
    return "stand_in_platform.StandInPlatform"
