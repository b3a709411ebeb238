// Posts the body to the URL twice with `fetch`, whole and then chunked, and prints each answer.
const [url, text] = process.argv.slice(2);
for (const body of [text, new Blob([text]).stream()]) {
  const response = await fetch(url, { method: "POST", body, duplex: "half" });
  console.log(await response.text());
}
