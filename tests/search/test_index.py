import json
from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import ROOT, skip_unless
from toolcrib import SearchIndex


def search_keys(index, query, **options):
    return [key for key, _ in index.search(query, **options)]


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("KubePodCrashLooping", "crashed pods"),
        ("pod crash loop", "KubePodCrashLooping"),
        ("get_order_status", "orders"),
        ("HTTPServerError", "server"),
        ("listURLs", "url"),
        ("GitHub", "github"),
        ("Café", "CAFE"),
        ("数据库连接失败", "连接"),
        ("重启nginx服务", "nginx"),
        ("データベースを再起動する", "再起動"),
        ("데이터베이스를", "데이터베이스"),
        ("ฐานข้อมูลล่ม", "ข้อมูล"),
        ("डेटाबेस विफल", "विफल"),
        ("Ошибка диска", "ошибка"),
    ],
)
def test_other_forms_of_a_word_are_found(text, query):
    index = SearchIndex({"other": {"text": "something else 天气"}, "expected": {"text": text}})
    assert search_keys(index, query) == ["expected"]


def test_a_match_in_a_field_with_a_higher_weight_ranks_first():
    documents = {1: {"title": "disk", "body": "memory"}, 2: {"title": "memory", "body": "disk"}}
    assert search_keys(SearchIndex(documents, weights={"title": 3}), "disk") == [1, 2]
    assert search_keys(SearchIndex(documents, weights={"body": 3}), "disk") == [2, 1]


def test_the_filter_is_applied_before_the_limit():
    index = SearchIndex({number: {"text": "disk"} for number in range(10)})
    assert search_keys(index, "disk", limit=2, where=lambda number: number > 6) == [7, 8]


@given(st.lists(st.text() | st.text("xy Z_")), st.text() | st.text("xy Z_"), st.integers(0, 5))
def test_results_are_the_best_of_the_full_ranking(texts, query, limit):
    index = SearchIndex({number: {"text": text} for number, text in enumerate(texts)})
    full_ranking = index.search(query, len(texts))
    scores = [score for _, score in full_ranking]
    assert scores == sorted(scores, reverse=True)
    assert all(score > 0 for score in scores)
    assert index.search(query, limit) == full_ranking[:limit]


@pytest.mark.parametrize(("name", "baseline"), [("metatool", 0.595), ("seal-tools", 0.835)])
def test_recall_at_five_reaches_the_stemmed_baseline(name, baseline):
    directory = ROOT.parent / "shared" / "data" / name
    skip_unless(directory.is_dir(), f"The {name} data set is absent.")
    documents = {
        tool["name"]: {
            "name": tool["name"],
            "description": tool["description"],
            "parameters": " ".join(
                f"{key} {schema.get('description', '')}"
                for key, schema in tool["inputSchema"]["properties"].items()
            ),
        }
        for tool in json.loads((directory / "tools.json").read_bytes())["tools"]
    }
    index = SearchIndex(documents, weights={"name": 2, "parameters": 0.5})
    cases = [json.loads(line) for line in (directory / "queries.jsonl").read_bytes().splitlines()]
    recalls = [
        len({*search_keys(index, case["query"])} & {*case["tools"]}) / len(case["tools"]) for case in cases
    ]
    assert sum(recalls) / len(recalls) >= baseline


@pytest.mark.parametrize("query_length", [1, 3, 20, 400])
def test_a_score_is_the_sum_of_the_scores_of_the_query_terms(query_length):
    random = Random(query_length)
    words = [str(number) for number in range(400)]
    index = SearchIndex({key: {"text": " ".join(random.choices(words, k=30))} for key in range(200)})
    terms = random.sample(words, query_length)
    expected = Counter()
    for term in terms:
        expected.update(dict(index.search(term, 200)))

    query = " ".join(terms)
    assert dict(index.search(query, 200)) == pytest.approx(dict(expected))
    assert index.compute_scores(query) == pytest.approx([expected[key] for key in range(200)])
