"""A query's images, for a server that takes real ones."""

import base64
import struct
import zlib

from kvcheck.protocols.client import Query


def between_images(query: Query) -> list[tuple[int, ...]]:
    """The prompt's tokens before each image, and after the last."""
    texts, end = [], 0
    for start, length, _ in query.images:
        texts.append(query.prompt[end:start])
        end = start + length
    return [*texts, query.prompt[end:]]


def pixels_of(picture: int, width: int, height: int) -> bytes:
    """Red, green and blue, row by row."""
    return bytes((i * i * (picture + 1) + 97 * picture) % 251 for i in range(3 * width * height))


def image_part(picture: int, width: int, height: int) -> dict[str, object]:
    """As a part of a chat's message: a PNG file in a data URL."""
    pixels, stride = pixels_of(picture, width, height), 3 * width
    rows = b"".join(b"\0" + pixels[i : i + stride] for i in range(0, len(pixels), stride))
    chunks = b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    body = b"".join(struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    file = base64.b64encode(b"\x89PNG\r\n\x1a\n" + body).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{file}"}}
