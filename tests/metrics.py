"""Reads a gateway's counters."""

import re
from collections import Counter

import requests


def counts(gateway, name):
    """The values of `truetoken_NAME_total`, by their labels."""
    text = requests.get(str(gateway.base_url.join("/metrics")), timeout=60).text
    samples = re.findall(rf"^truetoken_{name}_total(\S*) (\d+)$", text, re.MULTILINE)
    return Counter({labels: int(value) for labels, value in samples})


def total(gateway, name):
    found = counts(gateway, name)
    assert found, f"there is no counter {name}"
    return found.total()


def requests_in(gateway, mode):
    by_labels = counts(gateway, "requests")
    return sum(count for labels, count in by_labels.items() if f'mode="{mode}"' in labels)
