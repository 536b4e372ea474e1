const viewer = document.getElementById("viewer"), slider = document.getElementById("slice");
const positions = JSON.parse(slider.dataset.positions);
function show() {
  viewer.style.setProperty("--slice", slider.value);
  document.getElementById("position").textContent = positions[slider.value];
}
slider.addEventListener("input", show);
viewer.addEventListener("wheel", event => {
  event.preventDefault();
  slider.value = Number(slider.value) - Math.sign(event.deltaY);
  show();
}, {passive: false});
show();
