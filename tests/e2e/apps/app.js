// An app that knows nothing of seawall: it asks for a greeting, and texts it in a loop.
import OpenAI from "openai";
import Twilio from "twilio";

const answer = await new OpenAI({ apiKey: "test-key" }).chat.completions.create({
  model: "m",
  messages: [{ role: "user", content: "Greet me." }],
});
const greeting = answer.choices[0]?.message.content ?? "";
console.log(greeting);

const twilio = Twilio("AC123", "test-token");
for (let round = 0; round < Number(process.argv[2]); round++) {
  await twilio.messages
    .create({ to: "+15005550001", from: "+15005550006", body: greeting })
    .catch((error) => console.log(error.code));
}
console.log((await twilio.verify.v2.services("VA1").fetch()).friendlyName);
