// Turns the mouse, fingers and keys into `pan(pixels)` and `zoom(factor, x)`. A factor under 1 zooms in.
function onGestures(element, pan, zoom) {
  const pressed = new Map();
  const xOf = (event) => event.clientX - element.getBoundingClientRect().x;

  function grip() {
    const [one, other = one] = pressed.values();
    return { x: (one.x + other.x) / 2, spread: Math.hypot(one.x - other.x, one.y - other.y) };
  }
  const press = (event) => pressed.set(event.pointerId, { x: xOf(event), y: event.clientY });

  element.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    element.setPointerCapture(event.pointerId);
    press(event);
  });
  element.addEventListener("pointermove", (event) => {
    if (!pressed.has(event.pointerId)) return;
    const before = grip();
    press(event);
    const after = grip();
    pan(before.x - after.x);
    if (before.spread && after.spread) zoom(before.spread / after.spread, after.x);
  });
  for (const end of ["pointerup", "pointercancel"]) element.addEventListener(end, (event) => pressed.delete(event.pointerId));
  // One finger may scroll the page. With two, that would cancel the pinch.
  element.addEventListener("touchmove", (event) => {
    if (event.touches.length > 1 && event.cancelable) event.preventDefault();
  }, { passive: false });

  element.addEventListener("wheel", (event) => {
    if (event.ctrlKey || event.metaKey) zoom(Math.exp(Math.max(-50, Math.min(50, event.deltaY)) / 100), xOf(event));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX);
    else return;
    event.preventDefault();
  }, { passive: false });
  element.addEventListener("dblclick", (event) => zoom(0.33, xOf(event)));
  element.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key], pixels = { ArrowLeft: -80, ArrowRight: 80 }[event.key];
    if (factor) zoom(factor);
    else if (pixels && event.shiftKey) pan(pixels);
  });
}
