// Reads out the step of the schedule that the pointer or the arrow keys choose.
if (byId("schedule")) {
  const plot = byId("schedule");
  const slider = plot.querySelector("input");
  const steps = [...byId("steps").children];
  const show = () => {
    const at = slider.valueAsNumber;
    steps.forEach((step, n) => (step.hidden = n !== at));
    plot.querySelector(".cursor").style.left = `${(100 * (at + 0.5)) / steps.length}%`;
    slider.setAttribute("aria-valuetext", steps[at].textContent);
  };
  const follow = (event) => {
    const box = plot.getBoundingClientRect();
    slider.value = Math.floor(((event.clientX - box.left) / box.width) * steps.length);
    show();
  };
  slider.addEventListener("input", show);
  plot.addEventListener("pointermove", follow);
  plot.addEventListener("click", (event) => {
    follow(event);
    slider.focus({ preventScroll: true });
  });
  show();
}
