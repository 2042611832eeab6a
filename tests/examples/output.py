import re


def is_only_progress(text):
    return re.fullmatch(r"(epoch \d+: batch \d+ of \d+: [\d,]+ samples/s, loss \S+\n)+", text)
