"""The pictures, documents and videos that a command is given. Each is read once, and at once."""

from pathlib import Path


def read_pictures(paths: list[Path], pages: str | None) -> list[object]:
    """Their bytes, so that a conversation does not change when a file does."""
    from greenroom.pipeline.prompt.media.image.documents import pictures_of
    from greenroom.pipeline.prompt.media.image.source import Picture
    from greenroom.pipeline.prompt.messages import MAX_MEDIA

    contents: list[object] = []
    for path, pictures in zip(paths, pictures_of(paths, pages, MAX_MEDIA), strict=True):
        if pictures == [path]:
            picture = Picture.of(path, 1)
            picture.decode(with_profile=False)  # while an error can still name the file
            contents.append(picture.content)
        else:
            contents += pictures
    return contents


def read_video(path: Path) -> object:
    from greenroom.pipeline.prompt.media.video.source import open_video

    return open_video(path, 1)
