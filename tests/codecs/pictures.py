"""Picture files that no encoder would write."""

import struct
import zlib

import numpy as np


def png(width, height, rows, colour_type=0, chunks=()):
    """`rows` are the bytes of each line, however many there are."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    packer = zlib.compressobj(1)
    data = b"".join(packer.compress(b"\0" + row) for row in rows) + packer.flush()
    header = struct.pack(">IIBBBBB", width, height, 8, colour_type, 0, 0, 0)
    parts = [(b"IHDR", header), *chunks, (b"IDAT", data), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts)


def grey_tiff(value, bits, tags=()):
    """16x16 pixels of one value. `tags` add to the usual ones, or replace them."""
    data = (value << 12 | value).to_bytes(3) * 128 if bits == 12 else np.full(256, value, f"<u{bits // 8}").tobytes()
    usual = {256: 16, 257: 16, 258: bits, 259: 1, 262: 1, 273: 8, 277: 1, 278: 16, 279: len(data)}
    entries = [struct.pack("<HHII", tag, 4, 1, number) for tag, number in sorted((usual | dict(tags)).items())]
    return (
        b"II*\0"
        + struct.pack("<I", 8 + len(data))
        + data
        + struct.pack("<H", len(entries))
        + b"".join(entries)
        + bytes(4)
    )


def with_bad_scan_header(jpeg):
    """Zeros for the parameters that only progressive files use, as some phones write them."""
    return jpeg.replace(b"\x03\x11\x00\x3f\x00", b"\x03\x11\x00\x00\x00", 1)


def with_stray_bytes(jpeg):
    return jpeg.replace(b"\xff\xda", b"\0\0\0\xff\xda", 1)


def with_unknown_version(jpeg):
    return jpeg.replace(b"JFIF\0\x01", b"JFIF\0\x07", 1)


def in_one_scan_for_each_colour(grey_jpeg):
    """A sequential JPEG in colour that is not interleaved, so that a decoder must keep all its coefficients."""
    frame, scan = grey_jpeg.index(b"\xff\xc0\x00\x0b"), grey_jpeg.index(b"\xff\xda")
    components = b"\x03" + b"".join(bytes([number, 0x11, 0]) for number in (1, 2, 3))
    header = grey_jpeg[:frame] + b"\xff\xc0\x00\x11" + grey_jpeg[frame + 4 : frame + 9] + components
    scans = (b"\xff\xda\x00\x08\x01" + bytes([number]) + grey_jpeg[scan + 6 : -2] for number in (1, 2, 3))
    return header + grey_jpeg[frame + 13 : scan] + b"".join(scans) + b"\xff\xd9"
