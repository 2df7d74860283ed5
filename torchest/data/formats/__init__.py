"""File formats: from bytes on a disk to blocks of typed rows."""
