# shellcheck shell=bash
# The tests of call sites, optimised with line tables only, and then with less and less to go by.

call_sites_in_each_state() {
  local program copy
  program=$(
    cargo rustc --quiet --features profile --test call_sites --message-format json-render-diagnostics \
      -- -C opt-level=3 -C debuginfo=line-tables-only | grep -o '"executable":"[^"]*' | cut -d '"' -f 4
  )
  copy=$(dirname "$program")/call_sites
  CALL_SITES_HAVE=lines "$program" --quiet --include-ignored
  objcopy --compress-debug-sections=zlib "$program" "$copy"
  CALL_SITES_HAVE=lines "$copy" --quiet formatted
  objcopy --only-keep-debug "$program" "$copy.debug"
  objcopy --strip-all --add-gnu-debuglink="$copy.debug" "$program" "$copy"
  CALL_SITES_HAVE=lines "$copy" --quiet formatted
  objcopy --strip-debug "$program" "$copy"
  CALL_SITES_HAVE=functions "$copy" --quiet
  objcopy --strip-all "$program" "$copy"
  CALL_SITES_HAVE=addresses "$copy" --quiet
  rm "$copy" "$copy.debug"
}

step call_sites_in_each_state
