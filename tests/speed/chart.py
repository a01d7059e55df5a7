#!/usr/bin/env python3
"""Draws assets/speed.svg, the README's chart, from the first table of docs/performance.md that
has both of Kafka's columns.
"""

import math
from html import escape
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ROWS = {
    "`fleet` MB/s": "1,000 small devices, MB/s",
    "`wide` MB/s": "Gateways on 2,000 partitions, MB/s",
    "`lz4` MB/s": "Agents that compress, MB/s",
    "`stream` MB/s": "Producers on default settings, MB/s",
    "`bulk` MB/s": "A backfill in large batches, MB/s",
    "`replay` MB/s": "Readers of a cached log, MB/s",
    "`light` p99 to the reader, ms": "p99 at 25 MB/s",
    "`tail` p99 to the reader, ms": "p99 at 187.5 MB/s",
    "`bulk` CPU s/GiB": "CPU time of the backfill",
    "peak resident MiB": "Peak memory",
    "start after kill -9, s": "Start after a crash",
}
PEERS = {
    "weirlog / Kafka, defaults": (
        "Kafka on its defaults, which do not sync",
        "#1f6fb2",
    ),
    "weirlog / Kafka, syncing": ("Kafka syncing every write", "#a9b8c6"),
}
WIDTH, TOP, ROW_HEIGHT, BAR_HEIGHT = 820, 76, 34, 13
EVEN_X, DOUBLING_WIDTH = 400, 58


def read_table():
    table, titles = {}, []
    for line in (ROOT / "docs/performance.md").read_text().splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if not titles:
            titles = cells if PEERS.keys() <= set(cells) else []
        elif not line:
            break
        else:
            table[cells[0]] = dict(zip(titles, cells, strict=True))
    return table


def text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def box(x, y, width, height, colour):
    return f'<rect x="{x:.0f}" y="{y}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def bar(y, times_better, colour):
    length = math.log2(times_better) * DOUBLING_WIDTH
    label = f"{times_better:.2g}x"
    yield box(EVEN_X + min(length, 0), y, abs(length), BAR_HEIGHT, colour)
    yield text(EVEN_X + max(length, 0) + 5, y + BAR_HEIGHT - 2, label, 'font-size="12"')


def shapes(table, height):
    yield box(0, 0, WIDTH, height, "#fff")
    title = "weirlog, syncing every write: times better than Kafka 4.4 (log scale)"
    yield text(16, 26, title, 'font-size="16" font-weight="bold"')
    for index, (name, colour) in enumerate(PEERS.values()):
        yield box(16 + 330 * index, 41, BAR_HEIGHT, BAR_HEIGHT, colour)
        yield text(35 + 330 * index, 52, name)
    for place, (row, label) in enumerate(ROWS.items()):
        y = TOP + place * ROW_HEIGHT
        yield text(16, y + BAR_HEIGHT + 4, label)
        for index, (column, (_, colour)) in enumerate(PEERS.items()):
            ratio = float(table[row][column].removesuffix("x"))
            yield from bar(
                y + index * BAR_HEIGHT, ratio if "MB/s" in row else 1 / ratio, colour
            )
    yield box(EVEN_X, TOP - 6, 1, len(ROWS) * ROW_HEIGHT + 4, "#222")
    yield text(EVEN_X - 8, height - 12, "Kafka is better", 'text-anchor="end"')
    yield text(EVEN_X + 8, height - 12, "weirlog is better")


def main():
    height = TOP + len(ROWS) * ROW_HEIGHT + 26
    frame = f'width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13" fill="#222"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>',
        *shapes(read_table(), height),
    ]
    (ROOT / "assets/speed.svg").write_text("\n".join([*lines, "</svg>\n"]))


main()
