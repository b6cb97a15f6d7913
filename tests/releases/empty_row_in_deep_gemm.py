"""Shows, with nothing of the suite, whether an empty row changes the scores of the rows after it.

Needs a GPU and vLLM. Prints, as JSON, how many rows of each batch are wrong, and how many of those
were scored with the query of the empty row before them.
"""

import json

import torch
from vllm.utils import deep_gemm

HEADS, PAGE = 64, 64


def wrong_rows(lengths):
    """Each row has one page. Small integers make every score exact."""
    rows, sms = len(lengths), torch.cuda.get_device_properties(0).multi_processor_count
    q, keys = (torch.randint(-2, 3, (rows, n, 128)).cuda().float() for n in (HEADS, PAGE))
    weights, scales = (torch.ones(rows, n).cuda() for n in (HEADS, PAGE))
    parts = (keys.to(torch.float8_e4m3fn).flatten(1), scales)
    pages = torch.cat([part.view(torch.uint8) for part in parts], 1).view(rows, PAGE, 1, 132)
    lengths = torch.tensor(lengths, dtype=torch.int32).cuda()[:, None]
    table = torch.arange(rows, dtype=torch.int32).cuda()[:, None]
    plan = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, sms)
    queries = (q.to(torch.float8_e4m3fn)[:, None], None)
    got = deep_gemm.fp8_fp4_paged_mqa_logits(queries, pages, weights, lengths, table, plan, PAGE)
    past = torch.arange(PAGE).cuda() >= lengths

    def matches(q):
        return ((got[:, :PAGE] == (q.double() @ keys.double().mT).relu().sum(1)) | past).all(1)

    return [int((~matches(q)).sum()), int((~matches(q) & matches(q.roll(1, 0))).sum())]


if __name__ == "__main__":
    torch.manual_seed(0)
    batches = {
        "no empty row": [PAGE] * 600,
        "empty rows last": [PAGE] * 300 + [0] * 300,
        "few rows": [PAGE, 0] * 20,
        "every other row empty": [PAGE, 0] * 300,
    }
    print(json.dumps({name: wrong_rows(lengths) for name, lengths in batches.items()}))
