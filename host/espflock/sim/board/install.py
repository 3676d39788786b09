"""Formats the image named in argv. Stdin gives its files: a line of JSON [path, length], then the bytes."""

import json
import sys

import vfs
from image import Image  # type: ignore[import-not-found]


def main() -> None:
    image = Image(sys.argv[1])
    vfs.VfsLfs2.mkfs(image)
    filesystem = vfs.VfsLfs2(image)  # type: ignore[abstract]
    folders = {""}
    while line := sys.stdin.buffer.readline():
        path, left = json.loads(line)
        parts = path.split("/")
        for depth in range(1, len(parts)):
            folder = "/".join(parts[:depth])
            if folder not in folders:
                filesystem.mkdir(folder)
                folders.add(folder)
        with filesystem.open(path, "wb") as file:
            while left:
                left -= file.write(sys.stdin.buffer.read(min(left, 4096)))


main()
