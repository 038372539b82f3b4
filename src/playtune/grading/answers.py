"""Finds the final answer in a text."""

import re

from playtune.grading.texts import pieces

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S | re.I)
_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\.|[{}]")
_AFTER_HASHES = re.compile(r"#{4,}[ \t]*(?:\n\s*)?([^\n#]*(?:#(?!###)[^\n#]*)*)")
# `####` can also start a Markdown heading. This pattern matches the typical titles of headings.
_TITLE = re.compile(
    r"\d+[.)]\s+\S*[^\W\d]|(step|part|case) \d|.*:$|(final )?(answer|solution|explanation|"
    r"reasoning|calculation|verification|check|conclusion|summary|note)s?\W*$",
    re.I,
)
_LABEL = re.compile(r"\banswer(?: is\b:?|\*{0,2} ?:)[*\s]*", re.I)
_UNIT_AFTER_BOX = re.compile(r"[$ ]*(\\text\{[^{}\d]*\}|hundred|thousand|[mb]illion|trillion)")
_REASON = re.compile(r",? (?:because|since) ")
_BETWEEN_BOXES = {"or", "and", ",", "/"}


def conclusion(text: str) -> str:
    """Return the text after the thinking. An unclosed `<think>` holds only drafts, and is cut."""
    return text.rpartition("</think>")[2].partition("<think>")[0].strip()


def marked_answer(text: str, is_number: bool = False) -> str | None:
    """Return the last answer in `<answer>` tags, in `\\boxed{}` or after `####`, or None.

    A `####` line with more text after it may be a Markdown heading. It is skipped if it looks like
    a title, or if it has no digit while the answer is a number or is also marked in another way.
    """
    text = conclusion(text)
    marks = {tag.start(): tag[1].strip().removeprefix("####") for tag in _TAGGED.finditer(text)}
    marks |= _last_boxes(text, is_number)
    needs_digit = is_number or bool(marks)
    for hashes in _AFTER_HASHES.finditer(text):
        line = hashes[1].partition("</answer>")[0]
        is_title = _TITLE.match(line.strip("* \r")) or (needs_digit and not has_digit(line))
        if not (is_title and hashes.end() < len(text)):
            marks[hashes.start()] = line
    positions = [position for position, answer in marks.items() if answer.strip()]
    return marks[max(positions)].strip() if positions else None


def stated_answer(text: str, is_number: bool = False) -> str | None:
    """Return the text after a label like `Answer:`, or without a label the marked answer, or None.

    The label is looked for in the marked answer, or on the last line if nothing is marked.
    """
    marked = marked_answer(text, is_number)
    _, *labelled = _LABEL.split(marked or conclusion(text).rpartition("\n")[2])
    return _REASON.split(labelled[-1])[0] if labelled and labelled[-1] else marked


def final_text(text: str) -> str:
    """Return the marked or labelled answer, or else the last line."""
    return stated_answer(text) or conclusion(text).rpartition("\n")[2].strip()


def has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _last_boxes(text: str, is_number: bool) -> dict[int, str]:
    """Map the position of the last `\\boxed{}` to its content.

    Boxes directly before it on the same line are joined to it, because together they form a list or
    several guesses.
    """
    opened: list[re.Match[str]] = []
    boxes = []
    for brace in _BRACE.finditer(text):
        if brace["box"] or brace[0] == "{":
            opened.append(brace)
        elif brace[0] == "}" and opened and (opening := opened.pop())["box"]:
            boxes.append((*opening.span(), brace.start()))
    answers: list[str] = []
    next_position = len(text)
    for position, start, end in sorted(boxes, reverse=True):
        gap = text[end + 1 : next_position]
        if answers and (end > next_position or "\n" in gap or set(pieces(gap)) - _BETWEEN_BOXES):
            break
        sign = "-" * text.endswith("-", 0, position)
        unit = is_number and _UNIT_AFTER_BOX.match(text, end + 1)
        answers.append(f"{sign}{text[start:end].strip()} {unit[1] if unit else ''}".strip())
        next_position = position
    return {max(boxes)[0]: ", ".join(dict.fromkeys(reversed(answers)))} if boxes else {}
