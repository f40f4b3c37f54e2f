# The app under `toolcrib serve`, for Azure Container Apps or any other host of containers.
# It starts only with TOOLCRIB_PUBLIC_URL, TOOLCRIB_STATE, and TOOLCRIB_KEY or TOOLCRIB_AUTH=entra.
FROM python:3.14-slim

ENV PYTHONUNBUFFERED=1
WORKDIR /app
COPY . .
RUN python -m pip install --no-cache-dir -r requirements.txt
# The app cannot write to its own folder, so it could not cache this later.
RUN python -m compileall -q .

RUN useradd --uid 10001 app && install -d -o app /data
USER 10001
EXPOSE 8080

# The server answers only to the host name in TOOLCRIB_PUBLIC_URL. The container's arguments are passed on.
ENTRYPOINT ["sh", "-c", "url=${TOOLCRIB_PUBLIC_URL:?set it to the address that clients use}; name=${url#*://}; exec python -m toolcrib serve --host 0.0.0.0 --port 8080 --allow-host \"${name%/}\" \"$@\"", "toolcrib"]
