// A page that is opened from a file cannot fetch, so it loads itself again, unless somebody is using it.
if (data.refresh_s) {
  const QUIET_MS = 20_000;
  let used = -Infinity;
  for (const kind of ["pointerdown", "keydown", "wheel"]) {
    addEventListener(kind, () => (used = performance.now()), { capture: true, passive: true });
  }
  setInterval(() => performance.now() - used > QUIET_MS && location.reload(), data.refresh_s * 1000);
  const ageS = Date.now() / 1000 - data.written;
  const note = document.getElementById("as-of");
  note.textContent = ` · as of ${new Date(data.written * 1000).toLocaleTimeString()}`;
  if (ageS > 120 + 10 * data.refresh_s) note.textContent += "; `launch list` tells if it is still running";
}
