import pytest

from launcher.spec.secrets import Redactor

SECRET = "s3cr3tValue"
PLANTED = [
    ["API_KEY=$"],
    ["db.password=$"],
    ["--env", "API_KEY=$"],
    ["--set=wandb.api_key=$"],
    ["--password", "-$"],
    ["--token", "$"],
    ["--hf-token=$"],
    ["--config", '{"db": {"password": "$"}, "rate": 1}'],
    ['--config={"auth":"$"}'],
    ["-H", "Authorization: Bearer $"],
    ["--accessKey", "$"],
    ["--db", "host=db user=me password=$ dbname=x"],
    ["DefaultEndpointsProtocol=https;AccountName=a;AccountKey=$==;EndpointSuffix=b"],
    ["postgres://me:$@db/x"],
    ["https://example.org/data?sig=$&version=2"],
    ["+trainer.logger.apiKey=$"],
    ["-c", "export AWS_SECRET_ACCESS_KEY=$; python train.py"],
]


@pytest.mark.parametrize("words", PLANTED, ids=" ".join)
def test_a_secret_is_hidden(words):
    kept = Redactor().arguments(word.replace("$", SECRET) for word in words)
    assert SECRET not in str(kept)
    assert len(kept) == len(words)


@pytest.mark.parametrize(
    "words",
    [
        ["--max-tokens", "512", "--tokenizer", "bpe", "--pad-token-id=0"],
        ["--use-auth", "--rate", "0.1"],
        ["--key-file", "a.pem", "--label_key=y", "--key-dim", "64"],
        ["model.passes=3", "--monkey=1", "https://example.org/a?b=1", '{"rate": 0.1}'],
    ],
    ids=" ".join,
)
def test_ordinary_arguments_stay(words):
    assert Redactor().arguments(words) == words


def test_no_secret_reaches_the_run_folder_even_through_an_error(work):
    spec = f"""
        cluster: {{worker: {{tasks: 1, args: [--api-key, {SECRET}1], task_env: {{secretName: {SECRET}2}}}}}}
        env: {{DATABASE: 'Server=a;Password={SECRET}3'}}
    """
    job = "import os, sys; raise ValueError(sys.argv[1:3], os.environ['DATABASE'], os.environ['PW'])"
    words = [word.replace("$", SECRET) for words in PLANTED for word in words]
    run = work.launch(spec, job, *words, flags=["--set", f"env.PW={SECRET}4"]).ends(1)
    files = [path for path in run.folder.rglob("*") if path.is_file()]
    # A log is what the job printed.
    assert [path.name for path in files if SECRET.encode() in path.read_bytes()] == ["worker-0.log"]
