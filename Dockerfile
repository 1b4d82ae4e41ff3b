FROM python:3.11-slim
WORKDIR /app

# The dependencies get a layer of their own, so that a change to the code doesn't install TensorFlow again.
COPY pyproject.toml ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
      > /tmp/requirements.txt \
 && pip install --no-cache-dir --requirement /tmp/requirements.txt

COPY README.md ./
COPY launcher launcher
RUN pip install --no-cache-dir --no-deps . && useradd --create-home --uid 1000 launch && chown launch /app
COPY cluster_specs cluster_specs
COPY jobs jobs
COPY docker/as-folder-owner /usr/local/bin/

USER launch
ENTRYPOINT ["launch"]
