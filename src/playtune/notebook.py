"""Helpers for Jupyter and Colab.

Each command runs in a separate process, so the GPU is freed when the command ends.
"""

import html
import subprocess
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

from playtune.report.charts import Curves
from playtune.report.page import write_report
from playtune.utils.processes import start_python
from playtune.utils.terminal import as_text

_REFRESH_SECONDS = 5
_SHOWN_LINES = 40


class CommandFailed(Exception):
    def _render_traceback_(self) -> list[str]:
        """Return the message, which IPython shows in place of a traceback."""
        return [str(self)]


def run_live(*arguments: object) -> None:
    """Run a playtune command and show its latest output. With `--out`, also show live curves."""
    from IPython.display import HTML, DisplayHandle

    words = list(map(str, arguments))
    out = Path(words[words.index("--out") + 1]) if "--out" in words[:-1] else None
    lines: deque[str] = deque(maxlen=_SHOWN_LINES)
    view = DisplayHandle()
    view.display(HTML(""))
    with start_python(
        *("-m", "playtune", *words),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        reader = threading.Thread(target=_read, args=(process, lines))
        reader.start()
        try:
            while reader.is_alive():
                reader.join(_REFRESH_SECONDS)
                view.update(HTML(_progress(out, "".join(lines.copy()))))
        except BaseException:
            process.terminate()  # The run saves a checkpoint before it exits.
            reader.join()
            raise
    view.update(HTML(_progress(out, "".join(lines))))
    if process.returncode:
        raise CommandFailed(
            f"playtune exited with status {process.returncode}. See its output above."
        )


def _read(process: "subprocess.Popen[str]", lines: deque[str]) -> None:
    for line in process.stdout or ():
        lines.append(line)


def _progress(out: Path | None, text: str) -> str:
    charts = []
    # Google Drive can fail briefly, and a failed chart must not end the run.
    with suppress(Exception):
        charts = Curves(out).learning() if out else []
    boxes = "".join(
        f'<div style="display:inline-block;width:340px">{chart}</div>' for chart in charts
    )
    return f"{boxes}<pre>{html.escape(as_text(text))}</pre>"


def show_report(run: str | Path) -> None:
    from IPython.display import HTML, display

    display(HTML(framed_report(Path(run))))


def framed_report(run: Path) -> str:
    page = html.escape(write_report(run).read_text(encoding="utf-8"))
    return f'<div><iframe sandbox srcdoc="{page}" width="100%" height="800"></iframe></div>'
