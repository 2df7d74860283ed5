"""The checksum that TensorFlow stores with records and with tensors."""

from collections.abc import Callable

from torchest.core.errors import import_extra


def masked_crc32c() -> Callable[[bytes], int]:
    """Returns the masked CRC-32C function. Masking makes it safe for data that contains CRCs."""
    crc32c = import_extra("google_crc32c", "data").value

    def masked(data: bytes) -> int:
        crc = crc32c(data)
        return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF

    return masked
