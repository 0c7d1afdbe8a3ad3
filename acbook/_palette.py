"""The colours of every figure and page."""

#: One colour per quantity, from the colour-blind-safe palette of Okabe and Ito.
COLOURS = {
    "exact": "#1a1a1a",
    "actor": "#0072b2",
    "critic": "#e69f00",
    "sampled": "#009e73",
    "wrong": "#d55e00",
    "other": "#cc79a7",
    "light": "#56b4e9",
    "neutral": "#8c8c8c",
}
