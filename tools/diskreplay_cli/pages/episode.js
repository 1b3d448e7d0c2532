// Moves the cameras, the plots' cursors and the values together. A "moment" is a step that is shown.
const data = JSON.parse(document.getElementById("data").textContent);
const [play, slider, label] = ["play", "time", "step"].map((id) => document.getElementById(id));
const cameras = document.querySelectorAll("#cameras img");
const values = document.querySelectorAll("#plots output");
const last = data.steps.length - 1;
let timer = null;

function show(moment) {
  slider.value = moment;
  const step = data.steps[moment];
  label.textContent = `step ${step}` + (data.fps ? `, ${(step / data.fps).toFixed(2)} s` : "");
  cameras.forEach((image, n) => (image.src = data.cameras[n][moment]));
  values.forEach((output, n) => (output.textContent = data.values[n][moment]));
  for (const cursor of document.querySelectorAll("#plots line")) {
    cursor.setAttribute("transform", `translate(${moment})`);
  }
}

function setPlaying(isPlaying) {
  clearInterval(timer);
  timer = null;
  play.textContent = isPlaying ? "Pause" : "Play";
  if (isPlaying) {
    timer = setInterval(() => show((slider.valueAsNumber + 1) % (last + 1)), data.milliseconds);
  }
}

function seek(moment) {
  setPlaying(false);
  show(Math.min(Math.max(Math.round(moment), 0), last));
}

play.addEventListener("click", () => setPlaying(timer === null));
slider.addEventListener("input", () => seek(slider.valueAsNumber));
for (const plot of document.querySelectorAll("#plots svg")) {
  const follow = (event) => {
    const box = plot.getBoundingClientRect();
    if (event.buttons) seek(((event.clientX - box.left) / box.width) * (last + 1) - 0.5);
  };
  plot.addEventListener("pointerdown", follow);
  plot.addEventListener("pointermove", follow);
}
show(0);
setPlaying(cameras.length > 0);
