// In the hidden frame of watching.js, the page only reports its data to the parent, and does not finish loading.
function answerUpdateRequest(message) {
  if (window.name !== "partwise-update") return;
  // The origin of a file cannot be named. A page that is served answers only its own origin.
  parent.postMessage(message, location.protocol === "file:" ? "*" : "/");
  window.stop();
}
