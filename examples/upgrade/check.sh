#!/bin/sh
# May this version of `fraud` be shipped? Usage: check.sh VERSION [REPORT.html]
#
# Runs the last day's requests on the live version and on VERSION, which Triton must have loaded beside it
# (`version_policy { all {} }` in config.pbtxt). Live offsets and replies are not touched.
set -eu
: "${1:?usage: check.sh VERSION [REPORT.html]}"

inferstream replay --config "$(dirname "$0")/inferstream.toml" \
    --compare fraud "fraud:$1" --since 1d \
    --tolerance 0.01 --min-agreement 99% \
    --rate 2000 --report "${2:-report.html}"

echo "Version $1 agrees. Set 'version = $1' under [models.fraud], and restart the workers."
