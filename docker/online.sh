#!/usr/bin/env bash
# Run a command that downloads. It also trusts the PEM text in CA_CERTIFICATES, for networks whose
# package mirrors have an authority of their own; nothing of that stays on disk.
set -euo pipefail

# The engine starts build steps at full priority, whatever the priority of the client.
set -- nice -n 19 "$@"
[[ ${CA_CERTIFICATES:-} ]] || exec "$@"
bundle=$(mktemp)
trap 'rm -f "$bundle"' EXIT
for public in /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt; do
    [[ ! -f $public ]] || cat "$public"
done >"$bundle"
printf '%s\n' "$CA_CERTIFICATES" >>"$bundle"
export {SSL_CERT_FILE,CURL_CA_BUNDLE,PIP_CERT,CARGO_HTTP_CAINFO,MAMBA_SSL_VERIFY}="$bundle"
"$@"
