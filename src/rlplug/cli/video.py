"""Writes the frames of an evaluation to a file."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rlplug.system.errors import UserError
from rlplug.system.output import require_output

# Players want even sides and 4:2:0 colour. A GIF gets a palette for each frame, so that it can be streamed.
FORMATS: dict[str, dict[str, Any]] = {
    ".mp4": {"quality": 8, "output_params": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"]},
    ".gif": {
        "codec": "gif",
        "pix_fmt_out": "pal8",
        "quality": None,
        "output_params": ["-vf", "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"],
    },
}


@contextmanager
def recording(path: Path) -> Iterator[Callable[[Any, float], None]]:
    """Gives an `on_frame`. The file appears only when it is whole."""
    require_output("--video", path, list(FORMATS))
    try:
        from imageio_ffmpeg import write_frames
    except ModuleNotFoundError:
        raise UserError(
            "--video needs the video extra. Run: pip install imageio-ffmpeg pygame-ce pillow"
        ) from None
    with TemporaryDirectory(dir=path.parent) as folder:
        unfinished, writers = Path(folder, f"video{path.suffix.lower()}").resolve(), list[Any]()
        with ExitStack() as stack:

            def on_frame(image: Any, rate: float) -> None:
                if not writers:
                    size, options = image.shape[1::-1], FORMATS[path.suffix.lower()]
                    writer = write_frames(str(unfinished), size, fps=rate, macro_block_size=1, **options)
                    writers.append(stack.enter_context(closing(writer)))
                    writer.send(None)
                writers[0].send(image.astype("uint8").tobytes())

            yield on_frame
        unfinished.replace(path)
