"""Translate held-out sentences of the synthetic grammar, and fail if under 95% match their references."""

import sys

import torchnmt
from jaxnmt.data.demo_grammar import SHOWCASE, generate_demo_splits

MIN_ACCURACY = 0.95

if __name__ == "__main__":
    pairs = [*SHOWCASE, *generate_demo_splits()["test"]]
    results = torchnmt.load(sys.argv[1]).translate([source for source, _ in pairs])
    for (source, reference), result in zip(SHOWCASE, results, strict=False):
        correction = "" if result.text == reference else f"  (should be: {reference})"
        print(f"{source}\n  {result.text}{correction}")
    match_count = sum(result.text == reference for result, (_, reference) in zip(results, pairs, strict=True))
    print(f"{match_count} of {len(pairs)} unseen synthetic sentences are translated exactly right.")
    sys.exit(match_count < MIN_ACCURACY * len(pairs))
