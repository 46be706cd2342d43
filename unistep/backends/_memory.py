"""Asks the operating system about memory that a framework has borrowed."""

import ctypes
import os


def is_read_only(address: int) -> bool:
    """Whether writing the byte at `address` would crash, as it does in a file mapped for reading.

    The kernel is asked to write the byte's own value there, and fails with an error where we would fault.
    """
    if not hasattr(os, "readv"):
        return False
    byte = (ctypes.c_char * 1).from_address(address)
    reader, writer = os.pipe()
    try:
        os.write(writer, byte.raw)
        os.readv(reader, [byte])
    except OSError:
        return True
    finally:
        os.close(reader)
        os.close(writer)
    return False
